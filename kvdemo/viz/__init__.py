"""A report outside the page: in a notebook, as Plotly figures, and as one HTML file."""
