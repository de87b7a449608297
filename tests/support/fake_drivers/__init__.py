"""Stand-ins for libcuda and libamdhip64, below the vendors' real Python bindings.

A test asks for the fixture `fake_cuda`, `fake_rocm` or `fake_gpu` (each in turn), and then loads on
the device `cuda`, `rocm` or `fake.device("sm_90")`. It fails if a call broke the vendor's rules.
"""
