"""Int8 matmuls with fused dequantization, and the SwitchBack linear layer built on them."""
