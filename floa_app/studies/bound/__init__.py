"""`floa bound`: the convergence bound for unreliable devices."""
