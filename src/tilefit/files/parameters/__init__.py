"""Files of named parameters: safetensors, GGUF and IREE's archives."""
