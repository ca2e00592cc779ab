"""What the tests share, other than servers: sample models, ways to run the command, and child processes."""
