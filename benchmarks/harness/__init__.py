"""What every benchmark uses to measure, and the results that it saves."""
