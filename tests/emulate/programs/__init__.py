"""Programs that are written for GPUs alone. Each public function is one scenario."""
