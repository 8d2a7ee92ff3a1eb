"""From text to a pack: lay the document out, study it with probes, compact it, and measure what was lost."""
