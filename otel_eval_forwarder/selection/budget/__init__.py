"""Every rule about spending: each agent's budget for a `window`, the limits of a `day`, and the `shares`."""
