"""Speed and memory of functx, as ratios against baselines timed in the same run."""
