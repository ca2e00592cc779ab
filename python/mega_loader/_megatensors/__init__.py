"""The part of megatensors' API that goes beyond loading tensors: metadata, footers, signatures, conversion and more.

It builds on `_core`. The bytes of the MEGA format are parsed and encoded by the native module alone.
"""
