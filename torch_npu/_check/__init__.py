"""What would go wrong or be slow on a card: `torch-npu check` and the pytest plugin share this."""
