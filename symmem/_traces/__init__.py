"""Memory over time: the peaks of phases, trace files, and the page that draws them."""
