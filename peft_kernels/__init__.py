from peft_kernels import ops
from peft_kernels.backends.choice import use_backend
