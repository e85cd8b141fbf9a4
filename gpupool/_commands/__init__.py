"""`gpupool run FILE`: each line of a file is a shell command, and runs on one GPU.

main -> lines (reads the file) -> logs (which have succeeded before) -> runner -> display
                                                                          |
                                                                        shell (in a worker)
"""
