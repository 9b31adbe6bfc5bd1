"""What a report shows beside the results."""
