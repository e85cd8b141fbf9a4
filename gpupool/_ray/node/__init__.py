"""What runs on a cluster's nodes: an actor for each device, which relays for ordinary workers."""
