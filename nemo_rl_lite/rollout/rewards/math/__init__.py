"""The `math` reward: finds a text's final answer, reads it as a value, and compares values."""
