"""Readers and writers of MONAI bundles, nnU-Net results directories and checkpoints."""
