"""What both engines use: products and sums of tiles, the rule, launches and their graphs."""
