"""SaGTTA and OptTTA: learned test-time augmentation."""
