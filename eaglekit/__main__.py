"""`python -m eaglekit`, which is also how `torchrun -m eaglekit` starts it."""

from eaglekit.cli.main import main

main()
