"""`python -m wrappers COMMAND`, which is `hybridrl COMMAND`."""

from wrappers.commands import main

if __name__ == "__main__":
    main()
