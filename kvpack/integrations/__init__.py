"""Sessions for other frameworks. Each module needs its extra."""
