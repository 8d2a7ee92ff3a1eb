"""The engine that has a vLLM server answer. That server loads kvpack/integrations/vllm as a plugin."""
