"""Training. The names here co-train one model on several tasks; `running` and `predicting` serve the commands."""

from peft_kernels.training.gates import plot_gates, task_gates
from peft_kernels.training.mixing import TaskMixture, mixing_rates
from peft_kernels.training.rates import parameter_groups
from peft_kernels.training.scoring import score_tasks
from peft_kernels.training.tasks import Task, check_prefixes

__all__ = [
    "Task",
    "TaskMixture",
    "check_prefixes",
    "mixing_rates",
    "parameter_groups",
    "plot_gates",
    "score_tasks",
    "task_gates",
]
