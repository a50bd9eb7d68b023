"""Every private part of torch that dptrain uses. Check this package against each new torch release."""
