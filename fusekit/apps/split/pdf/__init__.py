"""Page extraction from PDFs. Import it lazily: a prediction-only install has no pikepdf."""
