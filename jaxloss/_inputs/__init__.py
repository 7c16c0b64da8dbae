"""What users pass in: conversion, shapes, value checks and their messages."""
