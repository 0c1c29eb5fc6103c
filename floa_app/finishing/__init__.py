"""What validation rows decide: the best round's model, its calibration, and each site's own."""
