"""Models of Hugging Face's hub, with their own preprocessing."""
