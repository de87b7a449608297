"""SPIR-V for Vulkan, written word by word."""
