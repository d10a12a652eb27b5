def write_page(report, path, note=None): pass
