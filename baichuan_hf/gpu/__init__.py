"""The GPU path, which is off by default: compiled steps, FlexAttention and Triton."""
