"""What a program keeps between runs, and where its first values come from."""
