import sys

from onnx2jax.cli import main

sys.exit(main())
