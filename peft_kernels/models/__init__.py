"""Work on transformers and peft models. docs/architecture.md says what each folder holds."""

from peft_kernels.models.adapters.budget import for_budget
from peft_kernels.models.explain import explain
from peft_kernels.models.fuse import fuse, unfuse
from peft_kernels.models.spec.families import Family, Stack, SubLayer, register_family
from peft_kernels.models.tuners.prefix import prefix_gates

__all__ = ["Family", "Stack", "SubLayer", "explain", "for_budget", "fuse", "prefix_gates", "register_family", "unfuse"]
