"""The data of the training examples: scikit-learn's 1,797 handwritten digits."""

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load(size: int) -> list[np.ndarray]:
    """Training images, test images, training labels and test labels. Images are (size, size, 1)."""
    digits = load_digits()
    small = digits.images[..., None] / 8 - 1
    images = np.asarray(jax.image.resize(small, (len(small), size, size, 1), "bilinear"))
    return train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
