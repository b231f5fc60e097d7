"""The program file."""
