"""Co-training one model on several tasks: mixing them, scoring each, and looking at their gates."""

from peft_kernels.training.gates import plot_gates, task_gates
from peft_kernels.training.mixing import TaskMixture, mixing_rates
from peft_kernels.training.scoring import score_tasks
from peft_kernels.training.tasks import Task, check_prefixes

__all__ = ["Task", "TaskMixture", "check_prefixes", "mixing_rates", "plot_gates", "score_tasks", "task_gates"]
