import sys

from peft_kernels.cli import main

sys.exit(main())
