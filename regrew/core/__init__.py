"""What every layer shares: types, input checks, parameters, reports and control flow."""
