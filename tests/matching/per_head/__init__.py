"""The method for one head at a time, without padding. The fast code, which fits many at once, is held to it."""
