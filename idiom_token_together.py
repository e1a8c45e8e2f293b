"""Trains CoMEK, which is defined in contrastive_model.py."""

from contrastive_model import CoMEK
from tiankong import train_command

if __name__ == "__main__":
    train_command(CoMEK)
