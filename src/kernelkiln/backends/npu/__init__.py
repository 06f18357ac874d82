"""Huawei Ascend, through triton-ascend."""
