"""The rules that take ids back to text. Both back ends run them, through `backends/decoding.py`."""
