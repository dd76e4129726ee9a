"""From NIfTI files to nnU-Net's arrays, and back."""
