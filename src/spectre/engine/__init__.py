"""One engine for both roles: scheduling, the paged KV cache, the model and its kernels."""
