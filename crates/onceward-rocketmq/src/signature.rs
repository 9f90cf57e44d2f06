//! Signs a call with an access key, as RocketMQ's access control expects.

use ring::hmac;

#[derive(Clone)]
pub(crate) struct AccessKey {
    pub(crate) key: String,
    pub(crate) secret: String,
}

impl AccessKey {
    /// The `authorization` header. The signature covers the call's date and nothing else.
    pub(crate) fn authorization(&self, date_time: &str) -> String {
        let secret = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, self.secret.as_bytes());
        format!(
            "MQv2-HMAC-SHA1 Credential={}, SignedHeaders=x-mq-date-time, Signature={}",
            self.key,
            hex::encode_upper(hmac::sign(&secret, date_time.as_bytes()))
        )
    }
}

/// Seconds since 1970 as `YYYYMMDDThhmmssZ`.
pub(crate) fn date_time(seconds: u64) -> String {
    let is_leap = |year: u64| {
        year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400))
    };
    let (mut year, mut month, mut day) = (1970, 1, seconds / 86_400);
    while day >= 365 + u64::from(is_leap(year)) {
        day -= 365 + u64::from(is_leap(year));
        year += 1;
    }
    for length in [31, 28 + u64::from(is_leap(year)), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
        if day < length {
            break;
        }
        (month, day) = (month + 1, day - length);
    }
    let (hour, minute, second) = (seconds / 3_600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{year}{month:02}{:02}T{hour:02}{minute:02}{second:02}Z", day + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_are_right_around_leap_days_and_new_year() {
        assert_eq!(date_time(0), "19700101T000000Z");
        assert_eq!(date_time(1_709_251_199), "20240229T235959Z");
        assert_eq!(date_time(1_735_689_599), "20241231T235959Z");
        assert_eq!(date_time(1_735_689_600), "20250101T000000Z");
    }
}
