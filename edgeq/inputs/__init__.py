"""From a picture, a sound or an array to a model's input tensor.

These are functions of a model's TensorSpecs, so they serve any runner, local or remote.
"""
