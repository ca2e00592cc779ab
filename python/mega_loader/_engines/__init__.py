"""Loading into the classes of transformers, diffusers and PEFT. It builds on `_core` and `_megatensors`.

The plug-in for vLLM is the public module `mega_loader.vllm`.
"""
