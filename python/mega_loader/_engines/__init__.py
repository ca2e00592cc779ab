"""Loading into transformers, diffusers and PEFT, and into inference engines. It builds on `_core` and `_megatensors`.

The plug-ins for the engines are the public modules `mega_loader.vllm` and `mega_loader.sglang`.
"""
