"""The drafter's side: whom it lends to, and what it drafts for."""
