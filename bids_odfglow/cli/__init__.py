"""The two commands: arguments in, one frozen `Settings` out."""
