"""What happens to text before the model: a module for each stage, with its tables and kernel."""
