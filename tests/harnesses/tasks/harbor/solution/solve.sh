#!/bin/bash
add-up numbers.txt >total.txt
