"""From a plan to tokens: one decoding loop, and an adapter for each library that runs a model."""
